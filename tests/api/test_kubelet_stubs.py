import subprocess

from e2e.sandbox.programs import PROJECT


def test_the_grpc_stubs_match_the_proto_files(tmp_path):
    subprocess.run(["make", "stubs", f"STUBS={tmp_path}"], cwd=PROJECT, check=True, capture_output=True)
    fresh = {path.name: path.read_text() for path in tmp_path.glob("gpuyard/api/kubelet/*")}
    assert fresh == {path.name: path.read_text() for path in PROJECT.glob("api/kubelet/*_pb2*")}
