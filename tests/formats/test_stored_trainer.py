import shutil

import pytest

from tests.helpers import compute_relative_error, flatten_weights

from .fixture_files import FIXTURE_DIRECTORY, VERSIONS_SINCE_2, load_fixture
from .trainer_fixtures import CHECKPOINT_NAME, build_trainer


@pytest.mark.slow
@pytest.mark.parametrize("version", VERSIONS_SINCE_2)
def test_trainer_resumes_from_stored_projection_file(version, tmp_path):
    output_directory = shutil.copytree(FIXTURE_DIRECTORY / f"v{version}-trainer", tmp_path / "output")
    trainer, memory = build_trainer(output_directory)
    trainer.train(resume_from_checkpoint=str(output_directory / CHECKPOINT_NAME))
    assert memory.experiences == 1
    assert compute_relative_error(flatten_weights(trainer.model), load_fixture("trainer-expected", version)) < 1e-4
