import sys

from torchqkern.cli import main

sys.exit(main())
