import json

from tests.support import start_process, wait_for_exit


def test_compiled_update_replays_under_jax_and_a_wrong_result_fails(tmp_path):
    flags = ("--backbone", "resnet_v1_18", "--crop", 33, "--batch", 4, "--precision", "float32")
    wait_for_exit(start_process("benchmarks/export_step.py", tmp_path, *flags))
    output = wait_for_exit(start_process("-X", "importtime", "benchmarks/replay.py", tmp_path))
    assert "images_per_s" in output and " tensorflow\n" not in output and " deeplab\n" not in output
    manifest = json.loads((tmp_path / "step.json").read_text())
    manifest["expected"]["gradient_norms"][0] *= 2
    (tmp_path / "step.json").write_text(json.dumps(manifest))
    assert "disagrees" in wait_for_exit(start_process("benchmarks/replay.py", tmp_path), 1)
