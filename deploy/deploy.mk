PACKAGES := $(TARGET)/packages
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
IMAGE ?= localhost/profd:$(VERSION)

.PHONY: portable deb image-root image manifests

# As `build`, with the injection library linked against glibc 2.28.
portable:
	scripts/setup-system.sh build
	sysroot=$(or $(SYSROOT),$$(scripts/setup-sysroot.sh)) && PROFD_INJECT_SYSROOT=$$sysroot cargo build --release --locked

deb: portable
	deploy/debian/build.sh "$(TARGET)" $(VERSION) "$(PACKAGES)"

image-root: portable
	deploy/image/root.sh "$(TARGET)" "$(PACKAGES)/root/image"

image: image-root
	scripts/setup-system.sh image
	deploy/image/build.sh "$(PACKAGES)/root" "$(IMAGE)" "$(PACKAGES)/profd-image.tar"

# The plain manifests are the chart with its default values.
manifests:
	deploy/helm/render.sh "$$(scripts/setup-kubernetes.sh)/bin/helm" deploy/kubernetes
