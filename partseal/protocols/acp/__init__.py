"""The Agent Communication Protocol: runs, sessions and manifests over REST."""
