"""Networks that others have published: finding their files, and reading them as ours."""
