"""The Storage view: space, policies, the trash and the audit log."""
