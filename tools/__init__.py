"""Build and development scripts; not part of the installed package."""
