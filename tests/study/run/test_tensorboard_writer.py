from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.plugin_data_pb2 import HParamsPluginData

from ..commands import run_small_study


def test_each_run_logs_session_hparams_without_experiment_schema(tmp_path):
    run_small_study("--methods", "ewc,gpm", out=tmp_path)
    for method, setting, value in (("ewc", "ewc_lambda", 10), ("gpm", "threshold", 0.99)):
        events = EventAccumulator(str(next(tmp_path.glob(f"tensorboard/{method}_*/seed0")))).Reload()
        plugin_data = [
            HParamsPluginData.FromString(content) for content in events.PluginTagToContent("hparams").values()
        ]
        assert [data.WhichOneof("data") for data in plugin_data] == ["session_start_info", "session_end_info"]
        assert plugin_data[0].session_start_info.hparams[setting].number_value == value
        assert len(events.Scalars("Final/ACC")) == 1
