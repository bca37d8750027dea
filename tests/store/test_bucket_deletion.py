"""Collecting from buckets that keep old versions, or that need Content-MD5."""

import base64
import hashlib
import os
import uuid

import pytest
from botocore.awsrequest import AWSResponse

import sciencediscovery as sd
from cas.s3 import bucket

pytestmark = pytest.mark.local_files  # They bring their own stores.


class VersionedStore:
    def __init__(self, services, scratch):
        self.s3, self.bucket = services.bucket.client, f"b{uuid.uuid4().hex[:12]}"
        self.s3.create_bucket(Bucket=self.bucket, ObjectLockEnabledForBucket=True)
        self.s3.put_bucket_versioning(Bucket=self.bucket, VersioningConfiguration={"Status": "Enabled"})
        # SeaweedFS can take longer over a new bucket's first write than a store would wait.
        self.s3.put_object(Bucket=self.bucket, Key="ready", Body=b"ready")
        services.new_store(scratch).variables["s3_url"] = f"s3://{self.bucket}/lab"
        self.project = sd.connect(scratch)

    def versions(self, kind="Versions"):
        return self.s3.list_object_versions(Bucket=self.bucket, Prefix="lab/data/").get(kind, [])

    def add_garbage(self, size):
        self.project.unpin(self.project.put(os.urandom(size), pool="data"))

    def hold(self, size, status):
        [version] = [version for version in self.versions() if version["Size"] == size]
        where = {"Bucket": self.bucket, "Key": version["Key"], "VersionId": version["VersionId"]}
        self.s3.put_object_legal_hold(**where, LegalHold={"Status": status})


@pytest.fixture(scope="module")
def versioned(services, tmp_path_factory):
    return VersionedStore(services, tmp_path_factory.mktemp("versioned"))


@pytest.fixture
def before_sending():
    """`before_sending(operation, handler)` lets a handler see the store's requests, or answer in the bucket's place."""
    registered = []

    def register(operation, handler):
        registered.append((f"before-send.s3.{operation}", handler))
        bucket._client(os.getpid()).meta.events.register(*registered[-1])

    yield register
    for arguments in registered:
        bucket._client(os.getpid()).meta.events.unregister(*arguments)


def refusal(request, status, code):
    response = AWSResponse(request.url, status, {}, None)
    response._content = f"<Error><Code>{code}</Code></Error>".encode()
    return response


def test_old_versions_are_deleted_and_a_locked_one_is_reported_until_it_can_be(versioned):
    versioned.add_garbage(100)
    versioned.add_garbage(7)
    versioned.hold(7, "ON")
    freed = versioned.project.gc(ignore_leases=True)
    assert (freed.objects, freed.bytes, [version["Size"] for version in versioned.versions()]) == (1, 100, [7])
    assert "old versions of 1 deleted objects, 7 bytes" in freed.kept[0]
    versioned.hold(7, "OFF")
    freed = versioned.project.gc()
    assert (freed.bytes, freed.kept, versioned.versions(), versioned.versions("DeleteMarkers")) == (7, [], [], [])


def test_without_the_right_to_see_versions_nothing_is_said_to_be_freed(versioned, before_sending):
    denied = ["GetBucketVersioning", "ListObjectVersions"]
    for operation in denied:
        before_sending(operation, lambda request, **_: refusal(request, 403, "AccessDenied") if denied else None)
    versioned.add_garbage(50)
    freed = versioned.project.gc(ignore_leases=True)
    assert (freed.objects, freed.bytes) == (0, 0)
    assert "50 bytes, and did not let them be deleted (AccessDenied)" in freed.kept[0]
    denied.clear()
    assert (versioned.project.gc().bytes, versioned.versions()) == (50, [])


def test_the_old_version_of_a_needed_object_that_someone_else_deleted_stays(versioned):
    ref = versioned.project.put("needed", pool="data")
    [version] = versioned.versions()
    versioned.s3.delete_object(Bucket=versioned.bucket, Key=version["Key"])
    versioned.project.gc()
    assert [found["VersionId"] for found in versioned.versions()] == [version["VersionId"]]
    versioned.project.unpin(ref)
    versioned.project.gc(ignore_leases=True)
    assert versioned.versions() == []


def test_collection_works_on_a_bucket_that_needs_content_md5(shared_store, before_sending):
    def demand_md5(request, **_context):
        if request.headers.get("Content-MD5") != base64.b64encode(hashlib.md5(request.body).digest()):
            return refusal(request, 400, "MissingContentMD5")
        return None

    before_sending("DeleteObjects", demand_md5)
    project = sd.connect(shared_store.scratch)
    project.unpin(project.put("garbage"))
    assert (project.gc(ignore_leases=True).objects, shared_store.sizes()) == (1, {})
