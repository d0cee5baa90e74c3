from tests.server.conftest import direct, project, server

__all__ = ["direct", "project", "server"]
