"""The Jinja settings of every HTML page. Autoescaping keeps users' text as text."""

from jinja2 import Environment, PackageLoader, StrictUndefined


def create_html_environment(package_name: str) -> Environment:
    """Return an environment that loads the templates in the package `package_name`."""
    return Environment(
        loader=PackageLoader(package_name, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
