"""For `longhaul doctor`: probe.py PACKAGE_FOLDER REQUEST. It runs where a job's Python would."""

import sys

import job  # noqa: F401  (It loads longhaul from the folder, as for a job.)

from longhaul.maintenance.doctor.probe import main

main(sys.argv[2])
