"""Registry and Run. They compose the layers above and hold no logic of their own."""
