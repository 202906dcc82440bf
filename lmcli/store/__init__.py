"""The workspace, manifests and atomic writes."""
