#!/bin/bash
# Gives the manifests to a real API server and Job controller. There is no node, so the pods that they make are
# played here: each one's arguments are run with its environment, and the shards are merged.
set -euo pipefail
tools=${TOOLS:?}/kubernetes
if [[ ! -x $tools/bin/kube-apiserver ]]; then
    rm -rf "$tools"
    micromamba create -q -y -p "$tools" -c conda-forge kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd
fi
PATH=$tools/bin:$PATH
llmbench=$PWD/target/release/llmbench
# shellcheck source=.ci/daemons.sh
source .ci/daemons.sh

store=http://127.0.0.1:$(free_port)
port=$(free_port)
token=$(openssl rand -hex 16)
openssl genrsa -out "$scratch/accounts.key" 2048
echo "$token,admin,admin,system:masters" >"$scratch/tokens.csv"
daemon etcd --data-dir "$scratch/etcd" --listen-client-urls "$store" --advertise-client-urls "$store" \
    --listen-peer-urls "http://127.0.0.1:$(free_port)"
daemon kube-apiserver --etcd-servers "$store" --bind-address 127.0.0.1 --secure-port "$port" \
    --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir "$scratch" \
    --token-auth-file "$scratch/tokens.csv" --service-account-issuer https://localhost \
    --service-account-key-file "$scratch/accounts.key" --service-account-signing-key-file "$scratch/accounts.key"

export KUBECONFIG=$scratch/kubeconfig KUBECACHEDIR=$scratch/cache
eventually test -s "$scratch/apiserver.crt"
{
    kubectl config set-cluster local --server "https://127.0.0.1:$port" --certificate-authority "$scratch/apiserver.crt"
    kubectl config set-credentials admin --token "$token"
    kubectl config set-context local --cluster local --user admin
    kubectl config use-context local
} >/dev/null
eventually kubectl get --raw /readyz
daemon kube-controller-manager --kubeconfig "$KUBECONFIG" --controllers job,serviceaccount --secure-port 0 \
    --leader-elect=false
eventually kubectl get serviceaccount default
kubectl label namespace default pod-security.kubernetes.io/enforce=restricted

engine=$(free_port)
daemon "$llmbench" serve --model builtin:simulated --port "$engine"
kubectl create configmap llmbench --from-literal "URL=127.0.0.1:$engine" --from-literal DURATION=6s \
    --from-literal RUN=job --from-literal "START_AT=$(($(date +%s) + 8))"
kubectl apply --validate=strict --warnings-as-errors -f deploy/kubernetes
pods() { kubectl get pods --selector batch.kubernetes.io/job-name=llmbench "$@"; }
has_three_pods() { [[ $(pods --output name | wc -l) == 3 ]]; }
eventually has_three_pods

pods --output json >"$scratch/pods.json"
kubectl get configmap llmbench --output json >"$scratch/config.json"
tests/kubernetes/play_pods.py "$llmbench" "$scratch"
tests/kubernetes/waiting.sh

kubectl label --overwrite namespace default pod-security.kubernetes.io/enforce=baseline
kubectl apply --validate=strict --warnings-as-errors -f deploy/kubernetes/optional
