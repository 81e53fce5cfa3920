#!/usr/bin/env bash
# A real one-node Kubernetes cluster on Debian, without Docker or an image registry: etcd, the
# control plane, kubelet, kube-proxy, CoreDNS, containerd and runc. It needs root.
#
# It lives in its own network, mount, PID and cgroup namespaces and has no route to anywhere else.
# As with kind, the API server and one NodePort are published on the machine's loopback.
#
# Usage: bare.sh STATE_DIR create API_PORT HOST_PORT NODE_PORT | delete | load ARCHIVE
#                          | kill-api-server
set -euo pipefail

SELF=$(realpath "$0")
STATE=$1
NODE_IP=10.200.0.1 POD_CIDR=10.244.0.0/24 SERVICE_CIDR=10.96.0.0/16
export KUBECONFIG=$STATE/node.kubeconfig

certificate() {
  openssl req -x509 -newkey rsa:2048 -nodes -days 365 -keyout "$1.key" -out "$1.crt" "${@:2}" 2>/dev/null
}

print_kubeconfig() {
  cat <<YAML
{apiVersion: v1, kind: Config, current-context: bare,
 clusters: [{name: bare, cluster: {server: "https://$1", certificate-authority: "$STATE/api.crt"}}],
 users: [{name: admin, user: {client-certificate: "$STATE/admin.crt", client-key: "$STATE/admin.key"}}],
 contexts: [{name: bare, context: {cluster: bare, user: admin}}]}
YAML
}

write_config() {
  certificate api -subj /CN=kubernetes \
    -addext "subjectAltName=IP:127.0.0.1,IP:$NODE_IP,IP:10.96.0.1,DNS:kubernetes.default.svc"
  certificate admin -subj /O=system:masters/CN=admin
  openssl genrsa -out accounts.key 2048 2>/dev/null
  print_kubeconfig $NODE_IP:6443 >node.kubeconfig
  print_kubeconfig "127.0.0.1:$1" >kubeconfig
  # Without CAP_SYS_RESOURCE no OOM score may be lowered: the settings of a rootless node apply.
  cat >containerd.toml <<TOML
version = 2
root = "$STATE/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:dev"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = {bin_dir = "/usr/lib/cni", conf_dir = "$STATE/cni"}
TOML
  mkdir cni
  cat >cni/10-bridge.conflist <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [{"type": "bridge", "bridge": "cni0",
  "isDefaultGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "subnet": "$POD_CIDR", "dataDir": "$STATE/ipam"}}]}
JSON
  cat >kubelet.yaml <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
featureGates: {KubeletInUserNamespace: true}
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
clusterDNS: [$NODE_IP]
clusterDomain: cluster.local
resolvConf: ""
podLogsDir: "$STATE/pod-logs"
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 500Mi, imagefs.available: 500Mi}
YAML
  cat >Corefile <<CONF
cluster.local:53 {
  bind $NODE_IP
  kubernetes cluster.local {
    kubeconfig "$KUBECONFIG" bare
  }
}
.:53 {
  bind $NODE_IP
  template ANY ANY {
    rcode NXDOMAIN
  }
}
CONF
}

until_ok() {
  local deadline=$((SECONDS + 180))
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || { echo "timed out: $* (logs in $STATE/log)" >&2; return 1; }
    sleep 0.5
  done
}

# Runs a server, and again whenever it ends.
serve() { while :; do "$@" || sleep 1; done >>"$STATE/log/$1.log" 2>&1 & }

# Descriptor 9 is the machine's network namespace; a Unix socket joins the two.
publish() {
  serve socat "UNIX-LISTEN:/run/$1.sock,fork,unlink-early,backlog=128" "TCP:$NODE_IP:$2,nodelay"
  serve nsenter --net=/proc/self/fd/9 \
    socat "TCP-LISTEN:$1,bind=127.0.0.1,fork,reuseaddr,nodelay,backlog=128" "UNIX-CONNECT:/run/$1.sock"
}

private_mounts() {
  local controller directory setting copy
  mount -t tmpfs tmpfs /run
  umount -R /sys/fs/cgroup && mount -t tmpfs tmpfs /sys/fs/cgroup
  for controller in cpu cpuacct cpuset memory devices freezer blkio pids; do
    mount --mkdir -t cgroup -o $controller cgroup /sys/fs/cgroup/$controller
  done
  mount --mkdir -t cgroup -o none,name=systemd cgroup /sys/fs/cgroup/systemd
  for directory in /var/log/containers /var/lib/kubelet /var/lib/cni; do
    mount --mkdir -t tmpfs tmpfs $directory
  done
  # The kubelet would tune these settings of the whole machine: it gets private copies instead.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    copy=$(mktemp -p /run) && echo "${setting#*=}" >"$copy"
    mount --bind "$copy" "/proc/sys/${setting%=*}"
  done
  # The kubelet's sockets need a short path, however deep the checkout is.
  mount --bind "$STATE/kubelet" /var/lib/kubelet
  mount --make-rshared /
}

# PID 1 of the cluster's namespaces: when it ends, everything in the cluster ends.
node() {
  local outer_pid
  read -r outer_pid _ </proc/self/stat && echo "$outer_pid" >pid
  mount -t proc proc /proc
  hostname node
  private_mounts
  ip link set lo up
  ip link add node0 type bridge && ip addr add $NODE_IP/24 dev node0 && ip link set node0 up
  ip route add $SERVICE_CIDR dev node0
  sysctl -qw net.ipv4.ip_forward=1 net.bridge.bridge-nf-call-iptables=1
  publish "$1" 6443
  publish "$2" "$3"

  serve containerd --config containerd.toml
  serve etcd --data-dir /run/etcd
  serve kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$NODE_IP \
    --tls-cert-file=api.crt --tls-private-key-file=api.key --client-ca-file=admin.crt \
    --feature-gates=SizeBasedListCostEstimate=false \
    --authorization-mode=RBAC --service-cluster-ip-range=$SERVICE_CIDR \
    --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
    --service-account-issuer=https://kubernetes.default.svc \
    --kubelet-preferred-address-types=InternalIP
  until_ok kubectl get --raw /readyz
  serve kube-controller-manager --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 \
    --service-account-private-key-file=accounts.key --root-ca-file=api.crt
  serve kube-scheduler --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0
  serve kubelet --config=kubelet.yaml --kubeconfig="$KUBECONFIG" --node-ip=$NODE_IP
  serve kube-proxy --kubeconfig="$KUBECONFIG" --cluster-cidr=$POD_CIDR --conntrack-max-per-core=0 \
    --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0 --oom-score-adj=0
  serve coredns -conf Corefile
  wait
}

# Pods stay below the caller's own cgroups, so the caller's limits hold for them too.
enter_child_cgroups() {
  local controller own directory file name
  name=piton-$(cksum <<<"$STATE" | cut -d' ' -f1)
  while IFS=: read -r _ controller own; do
    controller=${controller#name=}
    directory=/sys/fs/cgroup/${controller:-unified}${own%/}/$name
    mkdir -p "$directory" && echo "$directory" >>cgroups
    if [[ $controller == cpuset ]]; then
      for file in cpus mems; do cat "$directory/../cpuset.$file" >"$directory/cpuset.$file"; done
    fi
    # By default the whole cluster would get no more of a busy CPU than one process does.
    if [[ $controller == cpu ]]; then echo 4096 >"$directory/cpu.shares"; fi
    echo $BASHPID >"$directory/cgroup.procs"
  done <<<"$(cat /proc/self/cgroup)"
}

create() {
  cd "$STATE"
  mkdir log pod-logs kubelet
  write_config "$1"
  (
    enter_child_cgroups
    exec setsid unshare --net --mount --uts --cgroup --pid --fork bash "$SELF" "$STATE" node "$@"
  ) </dev/null >log/node.log 2>&1 9</proc/self/ns/net &
  export KUBECONFIG=$STATE/kubeconfig
  until_ok kubectl wait --for=condition=Ready node/node --timeout=5s
  until_ok kubectl get serviceaccount default
}

inside() { nsenter --mount --pid --target "$(cat "$STATE/pid")" "$@"; }

delete() {
  local pid directory
  pid=$(cat "$STATE/pid" 2>/dev/null) || pid=none
  # The number may have passed to another process since.
  if grep -qaF "$STATE" "/proc/$pid/cmdline" 2>/dev/null; then
    kill -KILL "$pid"
    until_ok test ! -e "/proc/$pid/cwd"
  fi
  if [[ -f $STATE/cgroups ]]; then
    while read -r directory; do
      [[ ! -d $directory ]] || until_ok find "$directory" -depth -type d -delete
    done <"$STATE/cgroups"
  fi
  rm -rf "$STATE"
}

kill_api_server() {
  local pid
  pid=$(pgrep --ns "$(cat "$STATE/pid")" --nslist pid --exact kube-apiserver)
  kill -KILL "$pid"
}

case $2 in
  create | delete | node) "$2" "${@:3}" ;;
  load) inside ctr --namespace k8s.io images import - <"$3" >/dev/null ;;
  kill-api-server) kill_api_server ;;
  *) sed -n '8,9s/^# //p' "$0" >&2; exit 2 ;;
esac
