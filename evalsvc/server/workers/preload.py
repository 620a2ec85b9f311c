"""Imported only by the fork server, where it loads the kernels that every worker inherits."""

import gc
import os
import signal
import threading

lazy from evalsvc.evaluation.warm_up import warm_up
lazy from evalsvc.runtime import logs, resource_limits


def _exit_if_orphaned(parent_pid: int, loaded_event: threading.Event) -> None:
    """Watch the parent, which `multiprocessing` does only after this module is imported."""
    while not loaded_event.wait(0.2):
        if os.getppid() != parent_pid:
            os._exit(1)


def _load_kernels() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(100_000)  # imports allocate much and free little
    loaded_event = threading.Event()
    watchdog = threading.Thread(
        target=_exit_if_orphaned, args=(os.getppid(), loaded_event), daemon=True
    )
    watchdog.start()
    logs.configure_logging()
    resource_limits.configure_allocator()
    warm_up()
    loaded_event.set()
    watchdog.join()
    # The parent completes running tasks before it stops, even if all processes get the signal.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


_load_kernels()
