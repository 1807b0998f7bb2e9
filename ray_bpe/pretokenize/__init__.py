"""Divides text into pretokens: at added tokens first, then by a recipe's steps."""
