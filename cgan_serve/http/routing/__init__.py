"""Route declarations, request parsing and the OpenAPI document."""
