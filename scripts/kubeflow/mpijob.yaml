# Two workers with four GPUs each, under Kubeflow's MPI operator. See docs/clusters.md#containers.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: tfglow
spec:
  slotsPerWorker: 4
  sshAuthMountPath: /home/glow/.ssh
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    cleanPodPolicy: Running
    backoffLimit: 5 # each restart resumes the run
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      template:
        spec:
          containers:
            - name: launcher
              image: tfglow
              args: [mpiexec, --mca, plm_rsh_args, -F /etc/tfglow/ssh_config,
                     python, train.py, --preset, celeba256, --data_dir, /data, --logdir, /logs/celeba256]
    Worker:
      replicas: 2
      template:
        spec:
          securityContext:
            fsGroup: 10001 # so that the image's user may write the volumes
          containers:
            - name: worker
              image: tfglow
              args: [/usr/sbin/sshd, -De, -f, /etc/tfglow/sshd_config]
              readinessProbe:
                tcpSocket: {port: 2222}
              resources:
                limits: {nvidia.com/gpu: 4}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: logs, mountPath: /logs}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - {name: data, persistentVolumeClaim: {claimName: tfglow-data}}
            - {name: logs, persistentVolumeClaim: {claimName: tfglow-logs}}
            - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
