import os
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]
config.name = "torchkiln"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_exec_root = str(Path(__file__).parents[2] / "build" / "lit")
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
