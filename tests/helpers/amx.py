"""The target `amx`, on this CPU's own tiles or on modelled ones."""

import pytest
import yaml

from bitsweep.runtimes.modelled_tiles import model_tiles
from bitsweep.sweep.config.config_files import bundle_root
from bitsweep.targets.cpu_features import TILE_FLAGS, required_flags, resolve
from bitsweep.targets.hardware import cpu_flags
from bitsweep.targets.settings import Target
from helpers.compiling import Machine

TARGET = Target(**yaml.safe_load((bundle_root() / "config/target/amx.yaml").read_text()))
AMX = Machine(TARGET.cpu, triple=TARGET.triple, attributes=TARGET.attributes)
MISSING = set(required_flags(resolve(AMX.cpu, AMX.triple, AMX.attributes))) - cpu_flags()


@pytest.fixture
def tiles():
    if MISSING - TILE_FLAGS:
        pytest.skip("modelled tiles need the rest of Sapphire Rapids' instructions")
    if MISSING:
        model_tiles()
