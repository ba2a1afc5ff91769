# shellcheck shell=bash disable=SC2154  # $work and $image are the caller's
# Building and running an image with Docker where its engine answers, else with buildah.
# buildah needs root, but neither an engine nor a registry: debootstrap makes the base image.

engine=$(if timeout 20 docker info >/dev/null 2>&1; then echo docker; else echo buildah; fi)

start_engine() {
    build_options=()
    [[ $engine == buildah ]] || return 0
    ((EUID == 0)) || fail "no Docker engine answers, and buildah needs root" "Start Docker, or run this as root."
    if ! { have buildah && have debootstrap && have ip; }; then require_apt buildah debootstrap iproute2; fi
    export BUILDAH_ISOLATION=chroot STORAGE_DRIVER=vfs CONTAINERS_STORAGE_CONF=$work/storage.conf
    printf '[storage]\ndriver = "vfs"\ngraphroot = "%s/images"\nrunroot = "%s/run"\n' "$work" "$work" \
        >"$CONTAINERS_STORAGE_CONF"
    build_options=(--pull-never --format docker --build-arg BASE_IMAGE=localhost/base)
    if ! buildah inspect --type image localhost/base >/dev/null 2>&1; then
        say "making a base image with debootstrap"
        debootstrap --variant=minbase bookworm "$work/base" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"} >/dev/null
        rm "$work"/base/var/cache/apt/archives/*.deb
        image_from_folder "$work/base" / localhost/base
        rm -rf "${work:?}/base"
    fi
}

# image_from_folder FOLDER PLACE NAME
image_from_folder() {
    local container
    container=$(buildah from scratch)
    buildah copy --quiet "$container" "$1" "$2"
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
    buildah commit --quiet --rm --format docker "$container" "$3" >/dev/null
}

# Hands this environment's package-index settings to the build, as secrets.
pass_pip_settings() {
    local setting variable
    {
        echo "[global]"
        for setting in index-url extra-index-url trusted-host default-timeout; do
            variable=PIP_$(tr 'a-z-' 'A-Z_' <<<"$setting")
            [[ -z ${!variable:-} ]] || echo "$setting = ${!variable}"
        done
        [[ -z ${PIP_CERT:-} ]] || echo "cert = /run/secrets/certificates"
    } >"$work/pip.conf"
    build_options+=(--secret "id=pip_conf,src=$work/pip.conf")
    [[ -z ${PIP_CERT:-} ]] || build_options+=(--secret "id=certificates,src=$PIP_CERT")
}

build_image() {
    pass_pip_settings
    if [[ $1 == gpu ]]; then
        build_options+=(--build-arg "HOROVOD_BUILD_CUDA_CC_LIST=${HOROVOD_BUILD_CUDA_CC_LIST:-}")
        if [[ $engine == buildah ]]; then
            [[ -x ${CUDA_HOME:-}/bin/nvcc ]] || fail "with buildah, the gpu target needs a toolkit in CUDA_HOME"
            image_from_folder "$CUDA_HOME" /usr/local/cuda localhost/cuda
            build_options+=(--build-arg CUDA_IMAGE=localhost/cuda)
        fi
    fi
    "$engine" build "${build_options[@]}" --target "$1" --tag "$image" "$root"
}

# in_image [COMMAND...]: offline, with $work/data and $work/logs mounted, as $user or the image's own.
in_image() {
    local options=(--volume "$work/data:/data" --volume "$work/logs:/logs" ${user:+--user "$user"})
    if [[ $engine == docker ]]; then
        docker run --rm --name "${work##*/}" --network none --shm-size 1g "${options[@]}" "$image" "$@"
        return
    fi
    local command=("$@") entrypoint
    read -ra entrypoint <<<"$(image_setting '{{range .Docker.Config.Entrypoint}}{{.}} {{end}}')"
    (($#)) || read -ra command <<<"$(image_setting '{{range .Docker.Config.Cmd}}{{.}} {{end}}')"
    buildah inspect --type container "$image-container" >/dev/null 2>&1 ||
        buildah from --quiet --pull-never --name "$image-container" "$image" >/dev/null
    # Or buildah may mount the image's own empty volumes in place of ours.
    buildah config --volume /data- --volume /logs- "$image-container"
    unshare --net sh -c 'ip link set lo up && exec "$@"' sh \
        buildah run "${options[@]}" "$image-container" -- "${entrypoint[@]}" "${command[@]}"
}

image_setting() { buildah inspect --type image --format "$1" "$image"; }

# stop_container PID: what `docker stop` does, to the container that this background job runs.
stop_container() {
    if [[ $engine == docker ]]; then
        docker stop --time 120 "${work##*/}" >/dev/null
        return
    fi
    local process=$1
    until [[ $(cat "/proc/$process/comm") == tini ]]; do
        process=$(pgrep --oldest --parent "$process")
    done
    kill -s "$(image_setting '{{.Docker.Config.StopSignal}}')" "$process"
}
