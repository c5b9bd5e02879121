"""Evaluates as much of GitHub's expressions and GitLab's rules as the generated files use."""

import re

_TOKEN = r"""'[^']*'|"[^"]*"|\$\w+|\b(?:github|vars|matrix)\.[\w.]+|always\(\)|null|&&|\|\||!(?!=)"""
_IN_PYTHON = {"&&": "and", "||": "or", "!": "not ", "always()": "True", "null": "None"}


def evaluate(expression, context):
    """A name that `context` lacks is null on GitLab, and empty on GitHub."""

    def in_python(found):
        token = found[0]
        if token[0] in "'\"":
            return token
        return _IN_PYTHON.get(token) or repr(context.get(token, None if token[0] == "$" else ""))

    return eval(re.sub(_TOKEN, in_python, expression.removeprefix("${{").removesuffix("}}").strip()))
