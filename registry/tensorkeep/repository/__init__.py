"""The protocol that joins the catalog and the store: opening, writing and reading."""
