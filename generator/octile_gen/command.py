"""`octile-generate`, which a platform wheel installs without the packages that building needs."""


def main() -> int:
    try:
        from octile_gen import cli
    except ModuleNotFoundError as error:
        raise SystemExit(
            f"error: the generator needs {error.name}; run `pip install 'octile[build]'`"
        ) from error
    return cli.main()
