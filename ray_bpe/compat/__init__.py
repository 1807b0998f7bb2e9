"""The trainer under the names of ffbpe and of the Go package itsubaki/gpt."""
