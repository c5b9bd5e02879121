"""The backend for OpenAI-compatible servers. See docs/servers.md."""
