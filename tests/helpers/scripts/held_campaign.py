"""Runs a campaign whose faulty rank waits for a signal after the first, second and fourth strike."""

import sys
import threading
from pathlib import Path

if __name__ == "__main__":
    from megatron_sdc.cli import main

    sys.exit(main())
elif __name__ == "__mp_main__":
    # multiprocessing runs this file again in each rank, whose output goes to its log.
    from megatron_sdc.lab.faults import injector

    announce = injector.announce

    def announce_and_wait(*lines):
        announce(*lines)
        if lines[0].startswith("STRUCK") and Path("/proc/self/fd/1").read_text().count("STRUCK") in (1, 2, 4):
            threading.Event().wait()

    injector.announce = announce_and_wait
