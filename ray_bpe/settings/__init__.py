"""This package defines every setting once, in small structs that each serve one layer.

A field's type, default and `About` make its YAML key, its Python argument and its flag.
`ray_bpe.settings.config` joins the structs into the flat `Config` that users see. To add a setting, add a
field here, use it, and describe it in docs/configuration.md.
"""
