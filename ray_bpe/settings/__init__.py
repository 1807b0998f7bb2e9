"""Every setting, defined once, in small groups that each serve one layer.

A field's type and its `setting` make its YAML key, its Python argument and its flag. A job's
spec joins the groups that it takes. To add a setting, add a field to a group, use it, and describe
it in docs/configuration.md.
"""
