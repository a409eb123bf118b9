"""The pytest plugin. pytest loads it for every project, so it imports torch only for an audit."""
