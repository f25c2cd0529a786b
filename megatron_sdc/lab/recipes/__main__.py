"""Counts what protection each of the installed Megatron-Bridge's pre-training recipes gets."""

import argparse
import contextlib
import csv
import importlib.util
import logging
import sys

from megatron_sdc.errors import SDCError, exit_with
from megatron_sdc.lab.cpu import mode


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/recipes", description=__doc__)
    parser.add_argument("--list", action="store_true", help="print a line of CSV for each recipe")
    wants_list = parser.parse_args().list
    # Bridge and its recipes print as they go.
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(sys.stderr):
        try:
            mode.enable(with_engine=True)
        except SDCError as error:
            exit_with(error)
        if not importlib.util.find_spec("megatron.bridge"):
            exit_with("Megatron-Bridge is not installed; scripts/recipes downloads it")
        from megatron_sdc.lab.recipes import count

        results, errors = count.count()
    if wants_list:
        rows = ((r.package, r.name, r.tier.value, r.why, " ".join(r.untested)) for r in results)
        csv.writer(sys.stdout).writerows([("package", "recipe", "tier", "why", "untested"), *rows])
    else:
        print(count.table(results))
    for name, why in errors.items():
        print(f"Not counted, as it cannot be built: {name} ({why})", file=sys.stderr)


if __name__ == "__main__":
    main()
