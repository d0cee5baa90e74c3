"""The Checkpoint view: what a checkpoint holds, how it scored and how it differs."""
