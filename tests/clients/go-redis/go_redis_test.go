// go-redis with its default settings, under which it sends a whole pipeline again after certain errors and
// after a read that times out. No command may run twice for that.
package goredistest

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/redis/go-redis/v9"
)

// More than the server runs in one transaction.
const pipelineLength = 200

var ctx = context.Background()

type server struct {
	process   *os.Process
	addresses map[string]string
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t *testing.T, what string, hasHappened func() bool) {
	t.Helper()
	for began := time.Now(); !hasHappened(); time.Sleep(20 * time.Millisecond) {
		if time.Since(began) > 90*time.Second {
			t.Fatal("it never happened that ", what)
		}
	}
}

func serve(t *testing.T, flags ...string) server {
	const anyPort = "127.0.0.1:0"
	usual := []string{"serve", "--data", t.TempDir(), "--pg", anyPort, "--http", anyPort, "--redis", anyPort, "--bedrock", "off"}
	command := exec.Command(os.Getenv("DOLERITE"), slices.Concat(usual, flags)...)
	output, err := command.StdoutPipe()
	must(t, err)
	must(t, command.Start())
	t.Cleanup(func() {
		_ = command.Process.Kill()
		_ = command.Wait()
	})
	addresses, url := map[string]string{}, regexp.MustCompile(`(\w+)://([0-9.:]+)`)
	for lines := bufio.NewScanner(output); lines.Scan(); {
		if found := url.FindStringSubmatch(lines.Text()); found != nil {
			addresses[found[1]] = found[2]
		} else if lines.Text() == "Ready" {
			return server{command.Process, addresses}
		}
	}
	t.Fatal("the server did not start")
	return server{}
}

func (s server) client(t *testing.T) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: s.addresses["redis"]})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// lock takes the write lock of the cache's database for that long, and returns at once.
func (s server) lock(t *testing.T, length time.Duration) (released *sync.WaitGroup) {
	conn, err := pgx.Connect(ctx, "postgres://tester@"+s.addresses["postgres"]+"/cache")
	must(t, err)
	_, err = conn.Exec(ctx, "BEGIN IMMEDIATE")
	must(t, err)
	released = new(sync.WaitGroup)
	released.Go(func() {
		time.Sleep(length)
		_ = conn.Close(ctx)
	})
	return released
}

// leader is empty unless the node is healthy.
func (s server) leader() string {
	var status struct{ Shards []struct{ Leader string } }
	for _, route := range []string{"/health", "/v1/status"} {
		reply, err := http.Get("http://" + s.addresses["http"] + route)
		if err != nil {
			return ""
		}
		_ = json.NewDecoder(reply.Body).Decode(&status)
		if _ = reply.Body.Close(); reply.StatusCode != http.StatusOK {
			return ""
		}
	}
	return status.Shards[0].Leader
}

// tally is what a client was told of the increments of one key.
type tally struct {
	key               string
	counted, doubtful int
}

func increment(t *testing.T, pipeline redis.Pipeliner, key string) tally {
	for range pipelineLength {
		pipeline.Incr(ctx, key)
	}
	commands, _ := pipeline.Exec(ctx)
	told := tally{key: key}
	for _, command := range commands {
		switch err := command.Err(); {
		case err == nil:
			told.counted++
		case redis.HasErrorPrefix(err, "UNKNOWN"):
			told.doubtful++
		case !redis.HasErrorPrefix(err, "ABORTED"):
			t.Errorf("%s: %v", key, err)
			told.doubtful++
		}
	}
	return told
}

func (told tally) check(t *testing.T, client *redis.Client) {
	// A write queues behind any that the server still has for this key.
	stored, err := client.IncrBy(ctx, told.key, 0).Result()
	must(t, err)
	if int(stored) < told.counted || int(stored) > told.counted+told.doubtful {
		t.Errorf("%d increments ran, and the client was told %+v", stored, told)
	}
}

func TestEverydayCommands(t *testing.T) {
	client := server{addresses: map[string]string{"redis": "127.0.0.1:" + os.Getenv("REDIS_PORT")}}.client(t)
	must(t, client.Set(ctx, "name", "Zoë", time.Hour).Err())
	must(t, client.HSet(ctx, "user", "city", "Oslo").Err())
	increment(t, client.TxPipeline(), "n").check(t, client)
	keys, _ := client.Scan(ctx, 0, "*", 0).Val()
	slices.Sort(keys)
	got := fmt.Sprint(keys, client.MGet(ctx, "name", "n").Val(), client.HGetAll(ctx, "user").Val())
	if got != "[n name user] [Zoë 200] map[city:Oslo]" {
		t.Error(got)
	}
}

func TestAPipelineThroughALockTimeout(t *testing.T) {
	for name, test := range map[string]struct {
		held  time.Duration
		flags []string
	}{
		"the lock comes between two transactions of the pipeline": {1500 * time.Millisecond, []string{"--lock-timeout=1s"}},
		"the lock comes after the client's read timeout":          {7 * time.Second, nil},
	} {
		t.Run(name, func(t *testing.T) {
			server := serve(t, test.flags...)
			client := server.client(t)
			must(t, client.Set(ctx, "n", 0, 0).Err())
			released := server.lock(t, test.held)
			told := increment(t, client.Pipeline(), "n")
			released.Wait()
			told.check(t, client)
			if again := increment(t, client.Pipeline(), "again"); again.counted != pipelineLength {
				t.Errorf("without the lock in the way: %+v", again)
			}
		})
	}
}

func TestOneCommandThroughAReadTimeout(t *testing.T) {
	server := serve(t)
	client := server.client(t)
	must(t, client.Set(ctx, "n", 0, 0).Err())
	defer server.lock(t, 7*time.Second).Wait()
	must(t, client.Incr(ctx, "n").Err())
	tally{key: "n", counted: 1}.check(t, client)
}

func TestPipelinesThroughALeadersKill(t *testing.T) {
	// Addresses of their own keep the nodes' peer ports free.
	var peers []string
	for range 3 {
		peers = append(peers, fmt.Sprintf("127.%d.%d.%d:7433", 2+rand.IntN(250), 2+rand.IntN(250), 2+rand.IntN(250)))
	}
	nodes := map[string]server{}
	for index, peer := range peers {
		name := fmt.Sprint("n", index)
		nodes[name] = serve(t, "--threads=1", "--node", name, "--peer", peer, "--join", strings.Join(peers, ","))
	}
	var leader string
	for _, node := range nodes {
		eventually(t, "there is a leader", func() bool { leader = node.leader(); return leader != "" })
	}
	victim := nodes[leader]
	delete(nodes, leader)

	var whole atomic.Int64
	var isOver atomic.Bool
	var writers sync.WaitGroup
	defer writers.Wait()
	defer isOver.Store(true)
	for name, node := range nodes {
		client := node.client(t)
		for writer := range 3 {
			writers.Go(func() {
				var all []tally
				for !isOver.Load() {
					told := increment(t, client.Pipeline(), fmt.Sprint(name, "/", writer, "/", len(all)))
					all = append(all, told)
					whole.Add(int64(told.counted / pipelineLength))
				}
				for _, told := range all {
					told.check(t, client)
				}
			})
		}
	}
	eventually(t, "they count", func() bool { return whole.Load() > 30 })
	must(t, victim.process.Kill())
	before := whole.Load()
	eventually(t, "they count on", func() bool { return whole.Load() > before+30 })
}
