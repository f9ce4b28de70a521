package faults

// Real nodes, each in a network namespace of its own. The test's namespace routes between them.

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

const peerPort = "7433"

type node struct {
	name, host, data string
	// Keeps the namespace alive while the server is down.
	holder *exec.Cmd
	server *exec.Cmd
}

type cluster struct {
	t     *testing.T
	nodes []*node
	flags []string
	// The routing rules that drop packets now.
	cuts [][]string
	// If there is one, the node whose process the nemesis does not end.
	spared *node
}

type status struct {
	Balanced bool
	Shards   []struct {
		Leader        string
		Voters        []string
		DatabaseCount int `json:"database_count"`
	}
}

var web = http.Client{Timeout: 2 * time.Second, Transport: &http.Transport{DisableKeepAlives: true}}

func scratch(t *testing.T) string {
	if *keep == "" {
		return t.TempDir()
	}
	folder, err := os.MkdirTemp(*keep, t.Name())
	if err != nil {
		t.Fatal(err)
	}
	return folder
}

func startCluster(t *testing.T, size int, flags ...string) *cluster {
	if interfaces, _ := net.Interfaces(); len(interfaces) != 1 {
		t.Fatal("this changes routes, so it must have a network of its own: use tests/faults/run")
	}
	c := &cluster{t: t, flags: flags}
	c.must(os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0))
	folder := scratch(t)
	t.Cleanup(c.dismantle)
	for number := range size {
		name := fmt.Sprintf("n%d", number)
		n := &node{name: name, host: fmt.Sprintf("10.0.%d.2", number), data: filepath.Join(folder, name)}
		c.nodes = append(c.nodes, n)
		c.wire(n, fmt.Sprintf("10.0.%d.1", number))
	}
	for _, n := range c.nodes {
		c.start(n)
	}
	c.waitUntilHealthy()
	return c
}

func (c *cluster) must(err error) {
	c.t.Helper()
	if err != nil {
		c.t.Fatal(err)
	}
}

func (c *cluster) run(words ...string) {
	c.t.Helper()
	if output, err := exec.Command(words[0], words[1:]...).CombinedOutput(); err != nil {
		c.t.Fatalf("%v: %v\n%s", words, err, output)
	}
}

func (n *node) inside(words ...string) []string {
	return append([]string{"nsenter", "--net", "--target", fmt.Sprint(n.holder.Process.Pid)}, words...)
}

func (c *cluster) wire(n *node, gateway string) {
	n.holder = exec.Command("sleep", "infinity")
	n.holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET, Pdeathsig: syscall.SIGKILL}
	c.must(n.holder.Start())
	c.run("ip", "link", "add", n.name, "type", "veth", "peer", "name", "eth0", "netns", fmt.Sprint(n.holder.Process.Pid))
	c.run("ip", "address", "add", gateway+"/24", "dev", n.name)
	c.run("ip", "link", "set", n.name, "up")
	c.run(n.inside("ip", "address", "add", n.host+"/24", "dev", "eth0")...)
	c.run(n.inside("ip", "link", "set", "eth0", "up")...)
	c.run(n.inside("ip", "link", "set", "lo", "up")...)
	c.run(n.inside("ip", "route", "add", "default", "via", gateway)...)
}

func (c *cluster) start(n *node) {
	var peers []string
	for _, other := range c.nodes {
		peers = append(peers, other.host+":"+peerPort)
	}
	c.serve(n, append([]string{
		"--node", n.name, "--peer", "0.0.0.0:" + peerPort,
		"--join", strings.Join(peers, ","), "--cluster-secret", "only for this test",
		// So that checkpoints and snapshots happen in a short run.
		"--checkpoint-log-size", "1MiB", "--retained-log", "0",
	}, c.flags...)...)
}

func (c *cluster) serve(n *node, flags ...string) {
	words := append(n.inside(os.Getenv("DOLERITE"), "serve", "--data", n.data, "--insecure", "--pg", n.host+":5433",
		"--http", n.host+":8433", "--redis", n.host+":6380", "--bedrock", n.host+":8888"), flags...)
	log, err := os.OpenFile(n.data+".log", os.O_CREATE|os.O_APPEND|os.O_WRONLY, 0o600)
	c.must(err)
	defer log.Close()
	n.server = exec.Command(words[0], words[1:]...)
	n.server.Stderr = log
	n.server.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	c.must(n.server.Start())
}

// end also shows whether the server had crashed by itself.
func (c *cluster) end(n *node, signal syscall.Signal) {
	c.must(n.server.Process.Signal(signal))
	err := n.server.Wait()
	status := n.server.ProcessState.Sys().(syscall.WaitStatus)
	n.server = nil
	if err != nil && status.Signal() != signal {
		c.t.Errorf("%s ended with %v", n.name, err)
	}
}

func (c *cluster) dismantle() {
	c.heal()
	for _, n := range c.nodes {
		if n.server != nil {
			c.end(n, syscall.SIGKILL)
		}
		c.run("ip", "link", "delete", n.name)
		c.must(n.holder.Process.Kill())
		_ = n.holder.Wait()
		if c.t.Failed() && *keep == "" {
			log, _ := os.ReadFile(n.data + ".log")
			c.t.Logf("%s's log:\n%s", n.name, log)
		}
	}
}

// logged counts the times that the nodes have logged these words.
func (c *cluster) logged(words string) (count int) {
	for _, n := range c.nodes {
		log, err := os.ReadFile(n.data + ".log")
		c.must(err)
		count += strings.Count(string(log), words)
	}
	return count
}

// cut silently drops the packets from one node to another that match `only`.
func (c *cluster) cut(from, to *node, only ...string) {
	rule := append(append([]string{"from", from.host, "to", to.host}, only...), "blackhole")
	c.run(append([]string{"ip", "rule", "add"}, rule...)...)
	c.cuts = append(c.cuts, rule)
}

func (c *cluster) heal() {
	for _, rule := range c.cuts {
		c.run(append([]string{"ip", "rule", "delete"}, rule...)...)
	}
	c.cuts = nil
}

func (n *node) status() (told status) {
	reply, err := web.Get("http://" + n.host + ":8433/v1/status")
	if err != nil {
		return
	}
	defer reply.Body.Close()
	_ = json.NewDecoder(reply.Body).Decode(&told)
	return
}

func (c *cluster) eventually(what string, holds func() bool) {
	c.t.Helper()
	for deadline := time.Now().Add(90 * time.Second); !holds(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			c.t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// leader is that of any shard that has a database.
func (c *cluster) leader(random *rand.Rand) *node {
	var leaders []*node
	c.eventually("there is a leader", func() bool {
		for _, n := range c.nodes {
			for number, shard := range n.status().Shards {
				if shard.Leader == n.name && (number == 0 || shard.DatabaseCount > 0) {
					leaders = append(leaders, n)
				}
			}
		}
		return len(leaders) > 0
	})
	return leaders[random.IntN(len(leaders))]
}

func (c *cluster) waitUntilHealthy() {
	for _, n := range c.nodes {
		c.eventually(n.name+" is healthy", n.isHealthy)
	}
}

func (n *node) isHealthy() bool {
	reply, err := web.Get("http://" + n.host + ":8433/health")
	return err == nil && reply.Body.Close() == nil && reply.StatusCode == http.StatusOK
}
