from tests.servers.fixtures import hub, remote, running_s3, running_web, s3, web  # noqa: F401
