"""Questions put to estimates."""
