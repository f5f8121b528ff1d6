"""The option that every benchmark takes: `--tiny`, the size at which the tests run it."""

import argparse


def parse_options(parser_or_description, **tiny_defaults):
    """Add `--tiny` and parse `sys.argv`. With that flag, `tiny_defaults` replace the defaults."""
    parser = parser_or_description
    if isinstance(parser, str):
        parser = argparse.ArgumentParser(description=parser)
    parser.add_argument(
        "--tiny", action="store_true", help="run each code path once; the figures mean nothing"
    )
    if parser.parse_args().tiny:
        parser.set_defaults(**tiny_defaults)
    return parser.parse_args()
