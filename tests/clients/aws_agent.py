"""Uses S3 and Bedrock as boto3 does by default, and prints what it saw."""

import hashlib
import io
import json
import os
import random
import urllib.request

import boto3
from botocore.config import Config
from botocore.exceptions import ClientError

session = boto3.Session(region_name="eu-west-1")
s3 = session.client("s3")
name = "notes/ü a+b=c.txt"
s3.put_object(Bucket="files", Key=name, Body=b"small", Metadata={"note": "two  words"})
large = random.Random(1).randbytes(9 << 20)
s3.upload_fileobj(io.BytesIO(large), "files", "large")

signer = session.client("s3", config=Config(signature_version="s3v4", s3={"addressing_style": "virtual"}))
url = signer.generate_presigned_url("put_object", {"Bucket": "files", "Key": "presigned"})
urllib.request.urlopen(urllib.request.Request(url, b"by URL", method="PUT")).close()

refusal = None
try:
    s3.get_object(Bucket="rival", Key="plans")
except ClientError as error:
    refusal = error.response["Error"]

bedrock = session.client("bedrock-runtime")
request = {
    "modelId": "test-model:0",
    "messages": [{"role": "user", "content": [{"text": "Hello"}]}],
    "inferenceConfig": {"maxTokens": 100},
}
answers = [bedrock.converse(**request)["output"]["message"]["content"][0]["text"]]
for event in bedrock.converse_stream(**request)["stream"]:
    if "contentBlockDelta" in event:
        answers.append(event["contentBlockDelta"]["delta"]["text"])

seen = {
    "read": s3.get_object(Bucket="files", Key=name)["Body"].read().decode(),
    "large_sha256": hashlib.sha256(large).hexdigest(),
    "refusal": refusal,
    "answers": answers,
    "environment": dict(os.environ),
}
print(json.dumps(seen))
