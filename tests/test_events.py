"""TensorBoard's event files, read by TensorBoard's own reader."""

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bidray import events
from bidray_envs.storage import Location
from mock_stores import make_azure_location


def read_points(accumulator):
    return [(point.step, point.value) for point in accumulator.Reload().Scalars("score")]


def test_validations_are_appended_to_one_file_that_a_running_reader_follows(tmp_path):
    events.write_series(Location.of(tmp_path), 1, {"score": 1.0})
    (file,) = tmp_path.iterdir()
    accumulator, inode = EventAccumulator(str(tmp_path)), file.stat().st_ino
    assert read_points(accumulator) == [(1, 1.0)]
    for updates in range(2, 251):
        events.write_series(Location.of(tmp_path), updates, {"score": float(updates)})
    assert list(tmp_path.iterdir()) == [file] and file.stat().st_ino == inode
    assert read_points(accumulator) == [(updates, updates) for updates in range(1, 251)]


def test_resuming_replaces_uncommitted_points_and_a_partial_record(tmp_path):
    for directory in (Location.of(tmp_path / "local"), make_azure_location(tmp_path / "remote")):
        for updates in (10, 20, 30, 40):
            events.write_series(directory, updates, {"score": 1.0})
        file = directory / events.EVENT_FILE
        file.write_bytes(file.read_bytes()[:-7])
        events.write_series(directory, 20, {"score": 2.0})
        assert read_points(EventAccumulator(directory.path)) == [(10, 1.0), (20, 2.0)]
