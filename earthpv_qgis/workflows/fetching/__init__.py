"""Jobs that download inputs."""
