import sys

from multiworld._cli import main

sys.exit(main())
