# shellcheck shell=bash
# What the clients' scripts share. Each function installs into $CACHE.

# Puts psql and pgbench on the PATH, from conda-forge if the system has none.
use_postgres_tools() {
    if psql --version &>/dev/null && pgbench --version &>/dev/null; then
        return
    fi
    use_postgres_18
}

# Puts PostgreSQL 18 on the PATH, from conda-forge.
use_postgres_18() {
    install_postgres "$CACHE/../postgresql"
    PATH=$CACHE/../postgresql/bin:$PATH
}

# install_postgres PREFIX: installs PostgreSQL's server and tools there from conda-forge, unless it has them.
install_postgres() {
    if [[ ! -x $1/bin/pgbench ]]; then
        command -v micromamba >/dev/null || fail "install micromamba, which installs PostgreSQL"
        micromamba create --quiet --yes --prefix "$1" --override-channels --channel conda-forge postgresql=18
    fi
}

# Puts Valkey 9's server and tools on the PATH, from conda-forge if the system has none.
use_valkey() {
    if [[ $(valkey-server --version 2>/dev/null) == *" v=9."* ]]; then
        return
    fi
    local prefix=$CACHE/../valkey-9
    if [[ ! -x $prefix/bin/valkey-server ]]; then
        command -v micromamba >/dev/null || fail "install Valkey 9, or micromamba"
        micromamba create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge valkey-server=9.1
    fi
    PATH=$prefix/bin:$PATH
}

# Puts a Python with this folder's requirements.txt on the PATH. Clients with the same file share it.
use_python() {
    local venv
    venv=$(dirname "$CACHE")/python-$(cksum <requirements.txt | cut --delimiter ' ' --fields 1)
    if ! cmp --silent requirements.txt "$venv/requirements.txt"; then
        python3 -m venv --clear "$venv"
        "$venv/bin/pip" install --quiet --requirement requirements.txt
        cp requirements.txt "$venv"
    fi
    PATH=$venv/bin:$PATH
    export PYTHONDONTWRITEBYTECODE=1
}

# Moves to a copy of this folder that has its npm packages.
use_node() {
    if ! cmp --silent package-lock.json "$CACHE/installed.json"; then
        cp package.json package-lock.json "$CACHE"
        npm ci --silent --no-audit --prefix "$CACHE"
        cp package-lock.json "$CACHE/installed.json"
    fi
    cp -R . "$CACHE"
    cd "$CACHE" || return
}

# Puts the jars of this folder's pom.xml on the CLASSPATH. Clients share one local repository.
use_maven() {
    if ! cmp --silent pom.xml "$CACHE/pom.xml"; then
        rm -rf "$CACHE/jars"
        mvn --quiet --batch-mode -Dmaven.repo.local="$CACHE/../maven" \
            dependency:copy-dependencies -DoutputDirectory="$CACHE/jars"
        cp pom.xml "$CACHE"
    fi
    export CLASSPATH="$CACHE/jars/*"
}

fail() {
    echo "$*" >&2
    exit 1
}

# expect WHAT EXPECTED ACTUAL
expect() {
    [[ $2 == "$3" ]] || fail "$1: expected '$2', got '$3'"
}

# refused PART COMMAND...: the command must fail, and say PART.
refused() {
    local said
    said=$("${@:2}" 2>&1) && fail "${*:2}: succeeded"
    [[ $said == *"$1"* ]] || fail "${*:2}: expected '$1', got '$said'"
}

# certify NAME KIND...: writes a certificate for localhost and 127.0.0.1 to NAME.pem, and its key to NAME.key.
certify() {
    openssl req -x509 -newkey "${@:2}" -nodes -keyout "$1.key" -out "$1.pem" -subj /CN=test \
        -addext subjectAltName=DNS:localhost,IP:127.0.0.1 -addext basicConstraints=CA:FALSE 2>/dev/null
}

# serve FLAG...: starts a further server on a new folder, in place of the last that this started. Sets PGPORT,
# HTTP_URL, BEDROCK_PORT and SERVER_PID.
serve() {
    stop_serving
    local folder
    folder=$(mktemp -d -p "$SCRATCH")
    : >"$folder/log"
    "$DOLERITE" serve --data "$folder/data" --pg 127.0.0.1:0 --http 127.0.0.1:0 --bedrock 127.0.0.1:0 --redis off \
        "$@" >>"$folder/log" 2>&1 &
    SERVER_PID=$!
    trap stop_serving EXIT
    until grep -qx Ready "$folder/log"; do
        kill -0 "$SERVER_PID" || fail "$(cat "$folder/log")"
        sleep 0.05
    done
    PGPORT=$(sed -nE 's|.*postgres://[^ ]*:([0-9]+).*|\1|p;T;q' "$folder/log")
    HTTP_URL=$(grep -om1 'https\?://[0-9.:]*' "$folder/log")
    BEDROCK_PORT=$(sed -nE 's|^ *Bedrock.*127.0.0.1:([0-9]+).*|\1|p' "$folder/log")
    export PGPORT HTTP_URL BEDROCK_PORT
}

stop_serving() {
    if [[ ${SERVER_PID:-} ]]; then
        kill "$SERVER_PID"
        wait "$SERVER_PID"
        SERVER_PID=''
    fi
}
