"""Bytes: blocks, packs and manifests, in a folder or in S3."""
