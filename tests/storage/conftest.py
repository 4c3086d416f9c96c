from tests.servers.fixtures import remote, running_s3, running_web, s3, web  # noqa: F401
