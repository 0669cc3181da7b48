"""HTTP: OpenAI's wire types, routes and streams."""
