"""Fronts over the one engine, for users of ffbpe and of the Go package itsubaki/gpt."""
