"""PostgreSQL and an S3 server (SeaweedFS) on loopback, for tests and benchmarks."""

import io
import json
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from cas.references import POOLS
from tests.support.harness import ROOT, SHARED_STORES
from tests.support.helpers import program

PASSWORD = "not-a-real-password"
ACCESS_KEY, SECRET_KEY = "dummy-access-key", "dummy-secret-key"
BUCKET = "lab"


def free_ports(count):
    """Below the range that the kernel hands out, where no connection can take one while its server restarts."""
    ports = []
    while len(ports) < count:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port := 12_000 + uuid.uuid4().int % 20_000))
            except OSError:
                continue
            ports += [port] * (port not in ports)
    return ports


class Service:
    """A server with a folder and ports of its own, which it keeps across restarts."""

    stop_signal = signal.SIGKILL
    user = None

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="sciencediscovery-service-"))
        self.process = None
        if self.user:
            shutil.chown(self.folder, self.user)

    def start(self):
        with open(log := self.folder / "log", "ab") as output:
            self.process = subprocess.Popen(self.command, cwd=self.folder, user=self.user, stdout=output, stderr=output)
        deadline = time.monotonic() + 90
        while not self.answers():
            assert self.process.poll() is None, log.read_text()[-3000:]
            assert time.monotonic() < deadline, log.read_text()[-3000:]
            time.sleep(0.1)

    def stop(self):
        """As a crash would."""
        self.process.send_signal(self.stop_signal)
        self.process.wait()

    def close(self):
        if self.process:
            self.stop()
        shutil.rmtree(self.folder)


class Postgres(Service):
    stop_signal = signal.SIGQUIT  # No checkpoint, so the next start recovers from the log.
    user = "postgres" if os.getuid() == 0 else None

    def __init__(self, *, synced):
        programs = Path(program("initdb", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True))).parent
        super().__init__()
        [self.port] = free_ports(1)
        (self.folder / "password").write_text(PASSWORD)
        # A language's collation, as most installations have, so that whatever assumes byte order shows.
        options = (
            "-D data -U lab --pwfile password -A password -E UTF8 -N --locale C --locale-provider icu --icu-locale en"
        )
        subprocess.run(
            [programs / "initdb", *options.split()], cwd=self.folder, user=self.user, check=True, capture_output=True
        )
        self.programs = programs
        self.command = [
            programs / "postgres",
            "-D",
            "data",
            "-h",
            "127.0.0.1",
            "-p",
            str(self.port),
            "-k",
            "",
            "-N",
            "200",
        ]

        self.command += [] if synced else ["-F"]

    def url(self, name):
        return f"postgres://lab:{PASSWORD}@127.0.0.1:{self.port}/{name}"

    def query(self, statement, database="postgres"):
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def answers(self):
        import psycopg

        try:
            return self.query("SELECT 1")
        except psycopg.OperationalError:
            return False


class Seaweed(Service):
    def __init__(self):
        weed = program("weed", ROOT / ".venv-services" / "bin")
        super().__init__()
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.ports = list(ports.values())
        self.endpoint = f"http://127.0.0.1:{ports['s3.port']}"
        identity = {"name": "lab", "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity | {"actions": ["Admin"]}]}))
        options = (
            "server -s3 -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.config=s3.json "
            "-s3.port.iceberg=0 -s3.localSocket=s3.sock -filer.localSocket=filer.sock -volume.max=100 "
            "-master.volumeSizeLimitMB=2000 -master.peers=none"
        )
        self.command = [weed, *options.split(), *(f"-{name}={port}" for name, port in ports.items())]
        self.variables = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            del os.environ[name]
        os.environ.update(self.variables)

        import boto3
        from botocore.config import Config

        self.client = boto3.Session().client("s3", config=Config(retries={"total_max_attempts": 1}, read_timeout=20))

    def stop(self):
        super().stop()
        for port in self.ports:  # It has no option to put these elsewhere.
            for left in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                left.unlink()

    def answers(self):
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            return self.client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(100_000))
        except (BotoCoreError, ClientError):
            return False


class Services(ExitStack):
    """Both servers. It points this process's AWS_* variables, and so its children's, at the bucket."""

    def __init__(self, *, synced=True):
        super().__init__()
        with ExitStack() as started:
            self.database = Postgres(synced=synced)
            started.callback(self.database.close)
            self.bucket = Seaweed()
            started.callback(self.bucket.close)
            self.database.start()
            self.bucket.start()
            self.push(started.pop_all())

    def new_store(self, scratch, template=None):
        """A new database and prefix, which the harness uses for whatever is given `scratch` as its data directory."""
        name = f"s{uuid.uuid4().hex[:12]}"
        self.database.query(f"CREATE DATABASE {name} TEMPLATE {template.name if template else 'template0'}")
        if template:
            store_id = self.bucket.client.get_object(Bucket=BUCKET, Key=f"{template.name}/store-id")["Body"].read()
            self.bucket.client.put_object(Bucket=BUCKET, Key=f"{name}/store-id", Body=store_id)
        return SharedStore(self, name, scratch)


class SharedStore:
    def __init__(self, services, name, scratch):
        self.services, self.name, self.scratch = services, name, Path(scratch)
        self.variables = {"database_url": services.database.url(name), "s3_url": f"s3://{BUCKET}/{name}"}
        self.s3 = services.bucket.client
        SHARED_STORES[self.scratch] = self

    def query(self, statement):
        return self.services.database.query(statement, self.name)

    def drop(self):
        del SHARED_STORES[self.scratch]
        self.services.database.query(f"DROP DATABASE {self.name} WITH (FORCE)")

    def sizes(self):
        """Of every object's bytes in the bucket, whether or not a row names them."""
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{self.name}/")
        return {
            BucketFile(self.s3, item["Key"]): item["Size"]
            for page in pages
            for item in page.get("Contents", [])
            if item["Key"].split("/")[1] in POOLS
        }

    def file_of(self, ref):
        rows = self.query(f"SELECT key FROM cas_object WHERE digest = '{ref.digest}' AND pool = '{ref.pool}'")
        return BucketFile(self.s3, f"{self.name}/{(rows and rows[0][0]) or 'nowhere'}")


@dataclass(frozen=True)
class BucketFile:
    """As much of a `Path` as it takes to look at an object's bytes, and to damage them."""

    s3: object
    key: str

    @property
    def name(self):
        return Path(self.key).stem

    def exists(self):
        return bool(self.s3.list_objects_v2(Bucket=BUCKET, Prefix=self.key).get("Contents"))

    def read_bytes(self):
        return self.s3.get_object(Bucket=BUCKET, Key=self.key)["Body"].read()

    def write_bytes(self, content):
        self.s3.put_object(Bucket=BUCKET, Key=self.key, Body=content)

    def unlink(self):
        self.s3.delete_object(Bucket=BUCKET, Key=self.key)

    @contextmanager
    def edited(self):
        yield (file := io.BytesIO(self.read_bytes()))
        self.write_bytes(file.getvalue())
