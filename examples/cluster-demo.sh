#!/usr/bin/env bash
# `make cluster-demo` runs this, with a cluster that has the images, and Piton's in PITON_IMAGE.
set -euo pipefail

say() { printf '\n# %s\n' "$*"; }
show() { printf '$ %s\n' "$*" && "$@"; }
kubectl() { command kubectl --namespace demo "$@"; }
pod_of_attempt() { kubectl get pods --selector "piton.dev/job=$1,piton.dev/attempt=$2" --output name; }
weights() { kubectl logs "$1" --container trainer | grep 'final weights'; }
wait_for() { show kubectl wait "tj/$1" --for "$2" --timeout 10m; }

say "Install Piton, and a MinIO to store into."
show helm upgrade --install piton charts/piton --namespace piton-system --create-namespace \
  --set-string "image.repository=${PITON_IMAGE%:*},image.tag=${PITON_IMAGE##*:}" --wait --hide-notes
command kubectl delete namespace demo --ignore-not-found
show kubectl create namespace demo
show kubectl apply --filename examples/minio/minio.yaml
show kubectl rollout status deployment/minio

say "Train a tiny GPT-2 with Hugging Face's Trainer. The script knows nothing of Piton."
show kubectl apply --filename examples/huggingface/trainingjob.yaml
deadline=$((SECONDS + 600))
until kubectl logs --selector piton.dev/job=gpt --container piton 2>&1 | grep 'stored checkpoint'; do
  ((SECONDS < deadline)) || { kubectl describe tj/gpt; exit 1; }
  sleep 1
done

say "Kill its pod, disk and all, without warning."
show kubectl delete "$(pod_of_attempt gpt 1)" --force --grace-period 0
wait_for gpt 'jsonpath={.status.restoredFrom.name}'

say "Meanwhile, run the same job undisturbed."
sed 's/\bgpt$/calm/' examples/huggingface/trainingjob.yaml | kubectl apply --filename -
wait_for gpt condition=Succeeded
wait_for calm condition=Succeeded
show kubectl get trainingjobs

resumed=$(pod_of_attempt gpt 2)
kubectl logs "$resumed" --container trainer | grep 'starting from /checkpoints'
killed=$(weights "$resumed")
calm=$(weights "$(pod_of_attempt calm 1)")
printf 'killed:      %s\nundisturbed: %s\n' "$killed" "$calm"
if [[ $killed != "$calm" ]]; then
  echo "The weights differ." >&2
  exit 1
fi
say "The weights are identical."
