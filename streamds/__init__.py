from streamds.errors import StreamdsError

__all__ = ["StreamdsError"]
