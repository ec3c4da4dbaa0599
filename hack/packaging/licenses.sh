# shellcheck shell=bash
# The licence texts of the Rust crates that programs hold. Part of hack/package.
# shellcheck disable=SC2154 # hack/package sets the architecture

# crate_licenses PACKAGE... prints each crate with its licence, and then each text once.
crate_licenses() {
    local triple=${cpu[$arch]}-unknown-linux-gnu used name version license manifest file sum
    local -A first=()
    need jq:jq
    used=$(as_caller cargo tree --quiet --locked --target "$triple" --edges normal,no-proc-macro --prefix none \
        "${@/#/--package=}" | cut -d ' ' -f 1,2 | sort -u)
    # shellcheck disable=SC2016 # jq fills in the variable
    as_caller cargo metadata --quiet --locked --format-version 1 --filter-platform "$triple" |
        jq --raw-output --arg used "$used" '($used | split("\n")) as $used | .packages | sort_by(.name, .version)[]
            | select(.source and ("\(.name) v\(.version)" | IN($used[]))) | [.name, .version, .license, .manifest_path] | @tsv' |
        while IFS=$'\t' read -r name version license manifest; do
            printf '==== %s %s: %s\n\n' "$name" "$version" "$license"
            while IFS= read -r file; do
                sum=$(sha256sum <"$file")
                if [ -n "${first[$sum]:-}" ]; then
                    printf '%s is the same as %s.\n\n' "${file##*/}" "${first[$sum]}"
                else
                    first[$sum]="${file##*/} of $name $version"
                    printf -- '-- %s\n\n%s\n\n' "${file##*/}" "$(cat "$file")"
                fi
            done < <(find "${manifest%/*}" -type f -regextype egrep -iregex '.*/(licen[cs]e|copying|notice)[^/]*' ! -name '*.rs' | LC_ALL=C sort)
        done
}
