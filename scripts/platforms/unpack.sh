# `unpack PACKAGE` puts a Debian package's files under build/ and sets $unpacked. An OpenCL runtime that was installed
# would be seen by every program on the machine. The package's dependencies must be installed; .ci/run lists them.

unpack() {
    unpacked=$root/build/$1
    [ -d "$unpacked" ] && return
    download=$(mktemp -d)
    (cd "$download" && apt-get download -qq -o APT::Sandbox::User=root "$1")
    mkdir -p "$root/build"
    dpkg -x "$download"/*.deb "$unpacked.partial"
    mv "$unpacked.partial" "$unpacked"
    rm -r "$download"
}
