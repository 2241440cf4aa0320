#!/bin/sh
# Make a private certificate authority, and one certificate signed by it, in a new folder.
# Whoever holds key.pem can run code on the cluster.
set -eu
folder=${1:?usage: certificates.sh NEW_FOLDER}
umask 077
mkdir "$folder"
cd "$folder"
new_key="-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
openssl req -x509 $new_key -days 365 -subj /CN=dgd-authority -keyout ca-key.pem -out ca.pem \
    -addext keyUsage=critical,keyCertSign
openssl req -x509 $new_key -days 365 -subj /CN=dgd -keyout key.pem -out cert.pem \
    -CA ca.pem -CAkey ca-key.pem -addext basicConstraints=critical,CA:FALSE
rm ca-key.pem  # nothing else is to be signed
