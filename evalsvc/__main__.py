"""The entry point of the `evalsvc` command."""

import gc
import sys
import traceback

from evalsvc.cli.exit_codes import ExitCode
lazy from evalsvc.cli.main import app


def main() -> None:
    """Run the command. An unexpected exception prints its traceback and exits with 4."""
    # Most allocations come from imports, which the garbage collector would scan repeatedly.
    gc.set_threshold(1_000_000)
    try:
        app(prog_name="evalsvc")
    except Exception:
        traceback.print_exc()
        sys.exit(ExitCode.UNEXPECTED_ERROR)
    finally:
        gc.freeze()  # Skips the full collection at interpreter exit.


if __name__ == "__main__":
    main()
