"""A store on a real S3-compatible server, on loopback."""

import os
import shutil
import subprocess

import pytest
import s3fs
from helpers import TINY_OPTIONS, build_cli_command, find_free_port, read_directory_files, start_process, wait_until


@pytest.mark.slow
def test_a_store_on_s3_equals_a_local_one_and_can_be_trained_on(store, tmp_path):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS's `weed` program")

    ports = {
        name: find_free_port()
        for service in ("master", "volume", "filer", "s3")
        for name in (f"{service}.port", f"{service}.port.grpc")
    }
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    server_command = [
        "weed",
        "server",
        "-s3",
        f"-dir={tmp_path}",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-volume.max=20",
    ]
    server_command += ["-master.volumeSizeLimitMB=32", *(f"-{name}={port}" for name, port in ports.items())]
    s3 = s3fs.S3FileSystem(
        key="dummy",
        secret="dummy",
        endpoint_url=endpoint,
        use_listings_cache=False,
        client_kwargs={"region_name": "us-east-1"},
    )

    def try_create_bucket():
        try:
            s3.makedirs("bucket", exist_ok=True)
            s3.pipe_file("bucket/ready", b"yes")
        except Exception:  # the server is still starting
            return False
        return True

    with start_process(server_command, env=environment):
        wait_until(try_create_bucket, poll_interval=1)
        url = "s3://bucket/store"
        for arguments in (
            ["prior_gen", "generate", url, "--tasks", 16, *TINY_OPTIONS],
            ["prior_gen", "generate", url, "--tasks", 48, *TINY_OPTIONS],
            ["prior_gen", "verify", url],
            ["train", "run", url, "--out", tmp_path / "run", "--steps", 4, "--batch", 4],
        ):
            subprocess.run(build_cli_command(*arguments), env=environment, check=True)
        assert {name.removeprefix("bucket/store/"): s3.cat_file(name) for name in s3.find(url)} == read_directory_files(
            store
        )
